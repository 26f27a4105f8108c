"""Finding patterns in a traced function, and replacing them with ops."""
