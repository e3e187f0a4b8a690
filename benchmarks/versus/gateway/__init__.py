"""The cases of `make versus` in which one HTTP client calls the gateway, HAProxy and nginx."""
