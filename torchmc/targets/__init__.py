"""What is sampled: densities, posteriors, their priors and data, and their gradients."""
