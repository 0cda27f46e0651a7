"""Writes a Hugging Face tokenizer as the engine's `tokenizer.mtok`, with the same ids for every text."""
