"""Rules for the products of quantised models and of mixtures of experts."""
