"""All that knows an older stored format. Each function runs where a file is opened, and gives today's form."""
