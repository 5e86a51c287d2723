"""How data-parallel training scales: measured on real ranks, and predicted past them."""
