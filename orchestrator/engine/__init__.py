"""The native engine's control side: the scheduler, and what each row does with its logits."""
