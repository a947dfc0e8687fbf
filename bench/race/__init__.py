"""kvindex and Dynamo's indexer, side by side."""
