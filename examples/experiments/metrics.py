def word_overlap(outputs: list[str], references: list[str]) -> dict[str, float]:
    """The share of the references' words that the answers have."""
    pairs = [(set(output.split()), reference.split()) for output, reference in zip(outputs, references, strict=True)]
    found = [word in answer for answer, words in pairs for word in words]
    return {"word_overlap": sum(found) / len(found)}
