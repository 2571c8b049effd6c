"""Finding sounds without a trained model: `search` by example, and `discover` by clustering."""
