// Sets the header that the selector and the path go by.
let event = parse_json(body);
headers.table = if event.status >= 500 { "errors" } else { event.meta?.kind ?? "other" };
