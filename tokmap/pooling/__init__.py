"""Groups of tokens, and the reduction of arrays over them."""
