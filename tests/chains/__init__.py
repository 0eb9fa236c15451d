"""Latent chains: hidden Markov, capture-recapture and state-space models."""
