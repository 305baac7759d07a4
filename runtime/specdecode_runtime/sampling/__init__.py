"""From logits to tokens. Every rule follows the path of the tree node that it applies to."""
