"""Networks, the Policy and everything else that acts."""
