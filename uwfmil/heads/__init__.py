"""The networks that turn a bag of features into outputs."""
