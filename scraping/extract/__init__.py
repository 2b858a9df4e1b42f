"""From the bytes of a page or a PDF to its text. Nothing here touches the network."""
