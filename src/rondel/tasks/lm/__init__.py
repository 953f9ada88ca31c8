"""Language models: predict the next character, byte or word."""
