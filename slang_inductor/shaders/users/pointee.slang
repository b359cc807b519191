// What lies at an address.
#ifdef D3D12
import bound;
#define POINTEE(T, address) Pointee<T>(address).value
#else
#define POINTEE(T, address) *(T*)(address)
#endif
