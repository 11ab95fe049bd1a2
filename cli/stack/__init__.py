"""The processes that commands start and look after: the embedded Redis, workers and Flower."""
