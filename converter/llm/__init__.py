"""Converts a language model from a folder as Hugging Face lays it out, to one that MNN's LLM engine loads."""
