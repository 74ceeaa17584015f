"""Any record set of a Croissant manifest: tables, JSON and images, loose or in archives."""
