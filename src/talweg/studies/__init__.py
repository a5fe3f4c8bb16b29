"""The demo and the papers' experiments: models, data and recipes."""
