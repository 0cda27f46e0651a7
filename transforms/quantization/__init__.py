"""The numerical methods that turn float weights into integer codes."""
