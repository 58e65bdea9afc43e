"""Pure parts: records, action specs, distributions, returns, losses and the minibatch loop."""
