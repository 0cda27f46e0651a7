"""The engines that run a model, all behind the one protocol in `protocol.py`."""
