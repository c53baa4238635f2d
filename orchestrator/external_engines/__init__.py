"""The transformers and DeepSpeed engines, which run other libraries' models on orchestrator's ranks."""
