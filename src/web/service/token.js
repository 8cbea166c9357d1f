// The token. It is kept in storage that only this origin can read; a cookie would also be sent to
// every other server on the same host, whatever its port.

/** A proxy may put several services under one origin. */
const KEY = `dsh-token:${location.pathname}`;

/** The service sends this page only if a token in its URL is right, so a link cannot plant one. */
const fromUrl = new URLSearchParams(location.search).get("token");

if (fromUrl !== null) {
  // The address gets copied and bookmarked.
  history.replaceState(null, "", location.pathname + location.hash);
  try {
    localStorage.setItem(KEY, fromUrl);
  } catch (error) {
    console.warn("dsh: the token cannot be stored, so a reload will need it again:", error);
  }
}

/** Read each time, as another tab may have been given a newer one. Empty if there is none. */
export function token() {
  try {
    return localStorage.getItem(KEY) ?? fromUrl ?? "";
  } catch {
    return fromUrl ?? "";
  }
}

export function authorization() {
  return { authorization: `Bearer ${token()}` };
}
