"""Reading users' files into arrays and data frames."""
