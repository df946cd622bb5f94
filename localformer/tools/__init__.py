"""Tools for a finished model: predictions, features and exports. Only the commands import this package."""
