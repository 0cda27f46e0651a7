"""The repairs that make a file hold in half precision: exact rescaling, and pins to float32."""
