"""`--from`: training a model further on new data, without forgetting what it knows."""
