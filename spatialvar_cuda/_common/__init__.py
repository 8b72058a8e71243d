"""What every part of the package may use. It imports none of them."""
