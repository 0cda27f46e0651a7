"""Rewrites a Hugging Face chat template in the part of Jinja that the engine gets right."""
