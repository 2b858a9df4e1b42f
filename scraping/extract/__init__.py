"""Extracts the text of pages and PDFs. Nothing here touches the network."""
