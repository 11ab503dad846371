"""What a posterior is made of: priors, and data in the forms that users have it."""
