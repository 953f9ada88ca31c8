"""Files to plain records, vocabularies, and the model folder. Nothing here imports torch."""
