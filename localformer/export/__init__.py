"""`localformer-export`: a trained classifier, in forms that other programs open."""
