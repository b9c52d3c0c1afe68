"""Watches one real step, and counts its ops."""
