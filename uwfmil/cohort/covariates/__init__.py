"""Covariates as a table gives them: what is known of a patient besides the images, such as age or sex."""
