"""Corrects the bookings, the estimates and the health of nodes from what is reported."""
