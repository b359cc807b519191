"""Keeps reads, writes and views as eager has them, where Inductor would move or copy them."""
