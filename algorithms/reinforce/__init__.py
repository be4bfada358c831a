"""A complete agent, written against eqxrl's public names alone."""
