// Requests to the server. routes.py defines the paths.

const DISCONNECTED_MESSAGE =
  "dotseg is not answering, so labelling is paused. Run the same command again, and this page will reconnect";
const TIMEOUT_MS = 20_000;

export class RequestError extends Error {
  /** @param {string} message @param {number} status the HTTP status, or 0 if there was no response */
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** Whether the server is gone, or has been replaced by one that this page cannot use. */
  get isDisconnection() {
    return this.status === 0 || this.status === 403;
  }
}

/**
 * @template T
 * @param {string} path
 * @param {RequestInit} options
 * @param {(response: Response) => Promise<T>} readBody
 */
async function sendRequest(path, options, readBody) {
  try {
    const response = await fetch(path, options);
    if (!response.ok) throw new RequestError(await response.text(), response.status);
    return await readBody(response);
  } catch (error) {
    throw error instanceof RequestError ? error : new RequestError(DISCONNECTED_MESSAGE, 0);
  }
}

/** For requests that the server answers quickly, so that a hung connection is noticed. */
export const withTimeout = () => ({ signal: AbortSignal.timeout(TIMEOUT_MS) });

/** @param {string} path @param {RequestInit} [options] @returns {Promise<any>} */
export const getJson = (path, options = {}) => sendRequest(path, options, (response) => response.json());

/** @param {string} path @param {unknown} body @param {RequestInit} [options] @returns {Promise<any>} */
export const postJson = (path, body, options = {}) =>
  getJson(path, { ...options, method: "POST", body: JSON.stringify(body) });

/** @param {string} path */
export const getBitmap = (path) => sendRequest(path, {}, async (response) => createImageBitmap(await response.blob()));

/** @param {unknown} error */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

/** Discards the error of a request whose failure is reported elsewhere. */
export const ignoreError = () => null;

/**
 * A least-recently-used cache of responses, so that prefetched units display at once. Failures are not kept.
 * @template T
 */
export class ResponseCache {
  /** @type {Map<string, Promise<T>>} */
  #responses = new Map();

  /** @param {(path: string) => Promise<T>} load @param {number} capacity */
  constructor(load, capacity) {
    this.load = load;
    this.capacity = capacity;
  }

  /** @param {string} path */
  get(path) {
    const response = this.#responses.get(path) ?? this.load(path);
    this.#responses.delete(path);
    this.#responses.set(path, response);
    response.catch(() => this.#responses.delete(path));
    if (this.#responses.size > this.capacity) this.#responses.delete([...this.#responses.keys()][0]);
    return response;
  }

  clear() {
    this.#responses.clear();
  }
}
