"""Dense products, in any algebra."""
