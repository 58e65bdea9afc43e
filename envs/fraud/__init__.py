"""A five-agent simulation of payment fraud."""
