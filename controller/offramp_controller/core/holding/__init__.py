"""Tasks that wait in the controller until a plain server has a slot for them."""
