"""From addresses to stored responses. Nothing here decides what the text of a page is."""
