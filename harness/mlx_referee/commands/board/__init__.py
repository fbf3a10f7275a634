"""`referee board`: takes in runs and rulings, and keeps the log and the site where they live."""
