"""`Draws`, and the predictions made from them."""
