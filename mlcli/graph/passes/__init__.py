"""Graph optimization passes. They match patterns of concrete layer types; all other code uses layer traits."""
