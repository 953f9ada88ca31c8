"""The model folder and all that it holds. Needs only NumPy and safetensors."""
