"""Facts or articles, and questions about them, as a key-value memory holds them."""
