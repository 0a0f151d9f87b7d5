"""What is right: the data model, NumPy references, laws and the judge."""
