"""Chat templates: what Hugging Face renders, and the same in the part of Jinja that the engine gets right."""
