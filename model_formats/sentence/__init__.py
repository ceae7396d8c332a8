"""sentence-transformers' files, which a model's folder or an adapter's may hold."""
